-- A value that changes with any DDL that members.sql could notice, at a small part of its cost. Such DDL writes or
-- deletes a catalog row, which changes the count or the sum of the transaction ids. Objects below 16384 are built in.
-- Temporary tables are left out, since some applications make them all day.
WITH classes AS (
    SELECT count(*), sum(age(xmin)), max(oid) AS newest FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't'
)
-- age() counts back from the present, so subtracting the age of a fixed id gives a sum that stands still.
SELECT string_agg(concat(count, ':', sum - count * age('3'::xid)), ' ') FROM (
    SELECT count, sum FROM classes
    UNION ALL SELECT count(*), sum(age(xmin)) FROM pg_attribute
        WHERE attnum > 0 AND attrelid BETWEEN 16384 AND (SELECT newest FROM classes)
    UNION ALL SELECT count(*), sum(age(xmin)) FROM pg_trigger
    UNION ALL SELECT count(*), sum(age(xmin)) FROM pg_proc WHERE oid >= 16384
    UNION ALL SELECT count(*), sum(age(xmin)) FROM pg_constraint
        WHERE contype IN ('p', 'f') AND conrelid BETWEEN 16384 AND (SELECT newest FROM classes)
    -- Row types and array types are renamed along with their table or their element.
    UNION ALL SELECT count(*), sum(age(xmin)) FROM pg_type WHERE oid >= 16384 AND typrelid = 0 AND typelem = 0
    UNION ALL SELECT count(*), sum(age(xmin)) FROM pg_inherits
    UNION ALL SELECT count(*), sum(age(xmin)) FROM pg_enum
    UNION ALL SELECT count(*), sum(age(xmin)) FROM pg_namespace WHERE NOT starts_with(nspname, 'pg_') AND oid >= 16384
) AS catalogs
