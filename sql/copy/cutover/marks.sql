-- Two texts that change with what neither the stream nor the schema's fingerprint shows. Every REFRESH
-- writes a materialized view's row in pg_class anew, even a concurrent one.
SELECT (SELECT concat(sum(hashtextextended(ROW(oid, xmin)::text, 0))) FROM pg_class WHERE relkind = 'm') AS views,
       (SELECT concat(sum(hashtextextended(ROW(setrole, setconfig)::text, 0)))
        FROM pg_db_role_setting WHERE setdatabase = 0) AS role_settings
