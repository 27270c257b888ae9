-- A text that changes when a value of one of the types $1 may print otherwise: with an enum's labels,
-- and with a composite's attributes. It is empty if the types hold neither.
WITH RECURSIVE types (oid) AS (
    SELECT unnest($1::oid[])
  UNION
    SELECT part FROM types JOIN pg_type t USING (oid)
    CROSS JOIN LATERAL (
        SELECT greatest(typelem, typbasetype) UNION ALL
        SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid UNION ALL
        SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)) parts (part)
    WHERE part >= 16384),
versions (version) AS (
    SELECT concat(e.oid, ':', e.xmin) FROM types JOIN pg_enum e ON enumtypid = types.oid
  UNION ALL
    SELECT concat(attrelid, '.', attnum, ':', a.xmin)
    FROM types JOIN pg_type USING (oid) JOIN pg_attribute a ON attrelid = typrelid)
SELECT coalesce(md5(string_agg(version, ' ' ORDER BY version)), '') FROM versions
