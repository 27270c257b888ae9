-- What decides whether this server suits logical replication for the client named $1, as JSON.
SELECT to_json(facts)::text FROM (
SELECT $1::text AS application_name,
       current_setting('wal_level') AS wal_level,
       current_setting('effective_wal_level', true) AS effective_wal_level,
       pg_is_in_recovery() AS is_standby,
       current_setting('max_slot_wal_keep_size') = '-1' AS unlimited_wal,
       (SELECT coalesce(ceil(max(CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END
                                 - restart_lsn) / 2 ^ 30), 0)::int8
        FROM pg_replication_slots) AS gigabytes_kept,
       current_setting('synchronous_standby_names') AS synchronous_standbys,
       -- A physical standby's sender is connected to no database.
       (SELECT string_agg(DISTINCT quote_ident(r.application_name), ', ')
        FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid)
        WHERE a.datid IS NULL) AS standbys,
       coalesce(current_setting('synchronized_standby_slots', true), '') = '' AS outruns_standbys,
       ARRAY[json_build_array('max_replication_slots', (SELECT count(*) FROM pg_replication_slots),
                              current_setting('max_replication_slots')::int8),
             json_build_array('max_wal_senders', (SELECT count(*) FROM pg_stat_replication),
                              current_setting('max_wal_senders')::int8)] AS capacities,
       current_user::text AS role,
       CASE WHEN current_setting('rds.logical_replication', true) IS NOT NULL THEN 'Rds'
            WHEN current_setting('cloudsql.logical_decoding', true) IS NOT NULL THEN 'CloudSql' END AS provider) facts
