-- After with_partitions.sql: the tables whose replica identity takes in a generated column that publication
-- $2 does not send, each with that column.
SELECT DISTINCT name, quote_ident(a.attname) AS generated
FROM checked
JOIN pg_attribute a ON a.attrelid = checked.oid AND a.attgenerated <> '' AND NOT a.attisdropped
WHERE NOT (a.attgenerated = 's' AND EXISTS (
          SELECT FROM pg_publication p WHERE pubname = $2 AND to_jsonb(p) ->> 'pubgencols' = 's'))
  -- From 18 on, a column list can name a generated column.
  AND NOT EXISTS (
      SELECT FROM pg_publication p
      JOIN pg_publication_rel listed ON listed.prpubid = p.oid AND listed.prrelid = checked.root
      JOIN pg_attribute own ON own.attrelid = checked.root AND own.attname = a.attname
      WHERE p.pubname = $2 AND to_jsonb(listed) -> 'prattrs' @> to_jsonb(own.attnum))
  AND (a.attnum = ANY (identity)
       -- Before 18, FULL simply leaves generated columns out.
       OR is_full AND current_setting('server_version_num')::int >= 180000)
ORDER BY 1, 2
