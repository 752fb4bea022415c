-- A small issue tracker, for docs/access.md.
CREATE TABLE repo (id INTEGER PRIMARY KEY, is_private BOOLEAN NOT NULL);
CREATE TABLE issue (
    id INTEGER PRIMARY KEY,
    repo_id INTEGER NOT NULL REFERENCES repo,
    author_id INTEGER NOT NULL,
    is_confidential BOOLEAN NOT NULL,
    title TEXT NOT NULL
);
CREATE INDEX issue_by_repo ON issue (repo_id);
CREATE TABLE team_user (team_id INTEGER, user_id INTEGER, left_on TEXT, PRIMARY KEY (team_id, user_id));
CREATE TABLE team_repo (team_id INTEGER, repo_id INTEGER, PRIMARY KEY (team_id, repo_id));

INSERT INTO repo VALUES (1, true), (2, true), (3, false);
INSERT INTO issue VALUES
    (10, 1, 6, false, 'Slow search'),
    (20, 2, 6, false, 'Wrong total'),
    (30, 3, 6, false, 'Typo in the README'),
    (31, 3, 5, true, 'Passwords in the log');
INSERT INTO team_user VALUES (1, 5, NULL);
INSERT INTO team_repo VALUES (1, 1);
