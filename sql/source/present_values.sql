-- Some values of the rows with given keys, for `format!`. It takes one key after another, and stops
-- once the values add up to the budget. The query may have waited for a migration's lock, so
-- `is_as_described` says whether its names still mean what they meant when it was written.
WITH RECURSIVE found (place, total, size, texts) AS (
    SELECT 0, 0::int8, NULL::int4, NULL::bytea[]
    UNION ALL
    SELECT previous.place + 1, previous.total + coalesce(sole.size, 0), sole.size,
           CASE WHEN sole.size <= {largest} THEN sole.texts END
    FROM found previous
    LEFT JOIN LATERAL (
        SELECT pg_catalog.pg_column_size(texts), texts, pg_catalog.count(*) OVER ()
        FROM (SELECT ARRAY[{texts}] FROM {table} candidate WHERE {condition} LIMIT 2) matching (texts)
    ) sole (size, texts, matches) ON sole.matches = 1
    WHERE previous.place < {count} AND previous.total <= {budget})
SELECT (SELECT described.oid = {oid} AND ARRAY(
                   SELECT xmin::text::int8 FROM pg_catalog.pg_attribute
                   WHERE attrelid = described.oid AND attnum > 0 ORDER BY attnum
               ) = ARRAY[{versions}]::int8[]
        FROM (SELECT {name}::regclass::oid) described (oid)) AS is_as_described,
       size, texts
FROM found WHERE place > 0 ORDER BY place
