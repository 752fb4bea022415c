-- Release 0.1 checks a file's format only when it opens it. With this column gone, a server of that release fails on
-- its next statement, opens the file again, and then stops with "Upgrade Gapless".
ALTER TABLE state RENAME COLUMN state TO json;
