-- Format 1. Each watched table adds a queue, and a function for each of its triggers.
-- For a role named gapless this schema comes first in the search path, so no name here is one that an application uses.

CREATE TABLE gapless.queue_reader (
    id     text PRIMARY KEY,  -- the one store that reads the queues
    format integer NOT NULL
);

CREATE TABLE gapless.queue_tokens (
    name  text PRIMARY KEY,
    token bigint NOT NULL DEFAULT 0  -- the store's horizon when it last took something from here
);
