-- An ordinary invoicing schema, for the guide in docs/fields.md: sqlite3 invoicing.db < examples/invoicing.sql
CREATE TABLE customers (
    id           INTEGER PRIMARY KEY,
    company_id   INTEGER NOT NULL,
    name         TEXT NOT NULL,
    credit_score INTEGER
);
INSERT INTO customers VALUES (1, 7, 'Harbour Cafe', 710), (2, 8, 'Hill Farm', 640);

CREATE TABLE invoices (
    id          INTEGER PRIMARY KEY,
    company_id  INTEGER NOT NULL,
    customer_id INTEGER NOT NULL REFERENCES customers,
    paid_on     DATE,
    voided_on   DATE
);
CREATE INDEX invoices_by_customer ON invoices (customer_id);
INSERT INTO invoices VALUES (42, 7, 1, NULL, NULL), (43, 8, 2, '2026-03-09', NULL);

CREATE TABLE products (
    id   INTEGER PRIMARY KEY,
    name TEXT NOT NULL
);
INSERT INTO products VALUES (1, 'Beans'), (2, 'Delivery');

CREATE TABLE lines (
    id         INTEGER PRIMARY KEY,
    invoice_id INTEGER NOT NULL REFERENCES invoices,
    product_id INTEGER,  -- a foreign key that nobody declared
    position   INTEGER NOT NULL,
    cents      INTEGER NOT NULL
);
CREATE INDEX lines_by_invoice ON lines (invoice_id);
INSERT INTO lines VALUES (1, 42, 2, 2, 500), (2, 42, 1, 1, 12000), (3, 43, 2, 1, 500);

CREATE TABLE tags (
    id   INTEGER PRIMARY KEY,
    name TEXT NOT NULL
);
INSERT INTO tags VALUES (1, 'wholesale'), (2, 'monthly');

CREATE TABLE invoice_tags (
    invoice_id INTEGER NOT NULL REFERENCES invoices,
    tag_id     INTEGER NOT NULL REFERENCES tags,
    PRIMARY KEY (invoice_id, tag_id)
);
CREATE INDEX invoice_tags_by_tag ON invoice_tags (tag_id);
INSERT INTO invoice_tags VALUES (42, 1), (42, 2);
