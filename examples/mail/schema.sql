PRAGMA journal_mode = WAL;

CREATE TABLE mailboxes (id INTEGER PRIMARY KEY, name TEXT NOT NULL, keeper TEXT NOT NULL);
CREATE TABLE mailbox_members (
    mailbox_id INTEGER NOT NULL REFERENCES mailboxes,
    user_id    TEXT NOT NULL,
    PRIMARY KEY (mailbox_id, user_id)
);
CREATE TABLE messages (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    mailbox_id  INTEGER NOT NULL REFERENCES mailboxes,
    folder      TEXT NOT NULL DEFAULT 'inbox' CHECK (folder IN ('inbox', 'archive')),
    sender      TEXT NOT NULL,
    subject     TEXT NOT NULL,
    received_at INTEGER NOT NULL DEFAULT (CAST(strftime('%s') AS INTEGER))
);

INSERT INTO mailboxes VALUES (1, 'Ada', 'Ada'), (2, 'Ben', 'Ben'), (3, 'Support', 'Ada');
INSERT INTO mailbox_members VALUES (1, 'Ada'), (2, 'Ben'), (3, 'Ada'), (3, 'Ben');
INSERT INTO messages (mailbox_id, folder, sender, subject) VALUES
    (1, 'inbox', 'Ben', 'Lunch on Friday?'),
    (2, 'inbox', 'Ada', 'Notes from the planning call'),
    (3, 'archive', 'customer@example.com', 'Thank you, it works now'),
    (3, 'inbox', 'customer@example.com', 'Where is my parcel?');
