-- What the source has for replication, besides slot $1 and publication $2: each kind with its names.
SELECT kind, array_agg(name ORDER BY name) AS names
FROM (SELECT 'slot', slot_name::text FROM pg_replication_slots
      WHERE slot_name <> $1 AND NOT temporary AND coalesce(database = current_database(), true)
    UNION ALL
      SELECT 'publication', pubname FROM pg_publication WHERE pubname <> $2
    UNION ALL
      SELECT 'subscription', subname FROM pg_subscription
      WHERE subdbid = (SELECT oid FROM pg_database WHERE datname = current_database())
    UNION ALL
      SELECT 'identity', oid::regclass::text FROM pg_class c
      WHERE relkind = 'r' AND relreplident = 'f'
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND indimmediate)) found (kind, name)
GROUP BY kind ORDER BY kind DESC
