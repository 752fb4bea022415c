-- Format 1. Each watched table adds a queue, and a function for each of its triggers.
CREATE SCHEMA IF NOT EXISTS gapless;

CREATE TABLE gapless.store (
    id     text PRIMARY KEY,  -- the one store that reads the queues
    format integer NOT NULL
);

CREATE TABLE gapless.tables (
    name  text PRIMARY KEY,
    token bigint NOT NULL DEFAULT 0  -- the store's horizon when it last took something from here
);
