-- Which parts of a copy's record exist, and whether this role may add a column to that record.
SELECT streams.oid IS NOT NULL AS streams,
       to_regclass('walstep.positions') IS NOT NULL AS positions,
       to_regclass('walstep.types') IS NOT NULL AS types,
       to_regclass('walstep.mirror') IS NOT NULL AS mirror,
       EXISTS (SELECT FROM pg_attribute WHERE attrelid = streams.oid AND attname = 'last_commit')
           AS last_commit,
       coalesce(pg_has_role(streams.relowner, 'USAGE'), true) AS may_alter
FROM (SELECT) always LEFT JOIN pg_class streams ON streams.oid = to_regclass('walstep.streams')
