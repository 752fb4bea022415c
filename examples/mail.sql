-- Mailboxes that users share: sqlite3 mail.db < examples/mail.sql
CREATE TABLE mailbox_members (
    mailbox_id INTEGER NOT NULL,
    user_id    INTEGER NOT NULL,
    revoked_at TEXT,
    PRIMARY KEY (mailbox_id, user_id)
);
INSERT INTO mailbox_members VALUES (1, 5, NULL), (2, 6, NULL);

CREATE TABLE mail (
    id         INTEGER PRIMARY KEY,
    mailbox_id INTEGER NOT NULL,
    subject    TEXT NOT NULL
);
INSERT INTO mail VALUES (10, 1, 'Lunch?'), (20, 2, 'Refund for Jane Doe'), (21, 2, 'Opening hours');
