-- A JSON pair for each type in $1: the type, and the relations whose rows its values can hold, through any
-- domains, arrays, ranges and composites. The relations are null if the catalog no longer shows what the type
-- held at transaction $2: it was dropped, or has lost an attribute that was laid out as a composite is.
WITH RECURSIVE part (whole, oid) AS (
    SELECT oid, oid FROM unnest($1::oid[]) AS oid
    UNION
    SELECT part.whole, inside.oid
    FROM part JOIN pg_type t USING (oid), LATERAL (
        VALUES (t.typbasetype), (t.typelem)
        UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)
        UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
    ) AS inside (oid)
    WHERE inside.oid <> 0)
SELECT json_build_array(whole::int8, CASE WHEN NOT bool_or(t.oid IS NULL OR EXISTS (
           SELECT FROM pg_attribute a
           WHERE a.attrelid = t.typrelid AND a.attisdropped AND a.attlen = -1 AND a.attalign = 'd'
             AND age(a.xmin) BETWEEN 0 AND age($2::int8::text::xid)))
       THEN coalesce(array_agg(t.typrelid::int8) FILTER (WHERE t.typrelid <> 0), '{}') END)::text
FROM part LEFT JOIN pg_type t USING (oid)
GROUP BY whole
