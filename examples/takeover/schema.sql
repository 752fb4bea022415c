-- A database that has had three hand-written APIs for years. Rows are never removed: they get a deleted_at.
PRAGMA journal_mode = WAL;

CREATE TABLE transactions (
    id integer PRIMARY KEY,
    company_id integer NOT NULL,
    booked_on text NOT NULL,
    cents integer NOT NULL,
    status text NOT NULL,
    memo text,
    updated_at integer NOT NULL,
    deleted_at integer
);
INSERT INTO transactions VALUES
    (1, 7, '2025-05-02', 1900, 'booked', NULL, 1746200000, NULL),
    (2, 7, '2025-05-09', 4500, 'pending', 'A duplicate', 1751000000, 1751000000),
    (3, 8, '2025-05-09', 700, 'booked', NULL, 1746800000, NULL),
    (4, 8, '2025-05-16', 1200, 'pending', NULL, 1751000000, 1751000000);

CREATE TABLE mail (
    id integer PRIMARY KEY,
    user_id integer NOT NULL,
    folder text NOT NULL,
    is_read boolean NOT NULL,
    deleted_at integer
);
INSERT INTO mail VALUES (12, 1, 'inbox', true, 1751000000), (31, 1, 'archive', true, NULL), (40, 2, 'inbox', false, NULL);

CREATE TABLE buildings (id integer PRIMARY KEY, name text NOT NULL, city text NOT NULL);
INSERT INTO buildings VALUES (1, 'Harbour House', 'Bergen'), (2, 'The Mill', 'Ghent');

CREATE TABLE erp__ledger (entry integer PRIMARY KEY, account text NOT NULL, cents integer NOT NULL);
INSERT INTO erp__ledger VALUES (1, '4000', 1900);
