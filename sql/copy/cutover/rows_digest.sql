-- The count and an unordered hash of some rows.
SELECT count(*) AS rows, coalesce(sum(('x' || left(encode(sha256(convert_to(ROW({columns})::text, 'UTF8')), 'hex'), 16))::bit(64)::int8), 0)::text AS hash
FROM {rows} WHERE {empty_path}
