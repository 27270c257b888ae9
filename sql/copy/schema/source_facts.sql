-- Asked of the source just after its catalog. Whatever that showed was committed before `seen_at`,
-- and the stream of a quiet source reaches `flushed` at once.
SELECT CASE WHEN pg_is_in_recovery() THEN greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn())
            ELSE pg_current_wal_insert_lsn() END::text AS seen_at,
       CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END::text AS flushed,
       -- The source is itself a copy, and we may read its record. After a cutover, nothing feeds it.
       EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
               JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = 'copy_oid'
               WHERE (n.nspname, c.relname) = ('walstep', 'tables')
                 AND NOT EXISTS (SELECT FROM pg_class WHERE (relnamespace, relname) = (n.oid, 'cutover'))
                 AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')) AS is_copy,
       -- One of the tables $1 that has triggers, foreign keys or rules, or else an event trigger.
       coalesce((SELECT acting::regclass::text
                 FROM (SELECT tgrelid FROM pg_trigger WHERE tgenabled = 'O' AND tgfoid <> 'unique_key_recheck'::regproc
                       UNION ALL SELECT ev_class FROM pg_rewrite WHERE ev_enabled = 'O') its (acting)
                 WHERE coalesce(pg_partition_root(acting), acting) = ANY ($1::oid[]) OR acting = ANY ($1::oid[]) LIMIT 1),
                (SELECT 'the source''s database' FROM pg_event_trigger WHERE evtenabled = 'O' LIMIT 1)) AS with_triggers
