-- Texts that change with what neither the stream nor the schema's fingerprint tells apart.
SELECT
    -- Every REFRESH writes a materialized view's row in pg_class anew, even a concurrent one.
    (SELECT concat(sum(hashtextextended(ROW(oid, xmin)::text, 0))) FROM pg_class WHERE relkind = 'm') AS views,
    -- Making a role read-only is a way to pause it, which the target is not to share.
    (SELECT concat(sum(hashtextextended(ROW(setrole, setting)::text, 0)))
     FROM pg_db_role_setting, unnest(setconfig) setting
     WHERE setdatabase = 0 AND setting !~ '^default_transaction_read_only=') AS role_settings,
    -- By their content, so that a grant changes nothing.
    (SELECT concat(sum(hashtextextended(ROW(attrelid, relname, attname, atttypid, atttypmod)::text, 0)))
     FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid
     WHERE relkind IN ('r', 'p') AND relpersistence <> 't' AND attrelid >= 16384 AND attnum > 0) AS columns
