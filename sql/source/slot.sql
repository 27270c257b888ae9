-- The slot named $1, as JSON. Newer versions have more columns, hence the detour through to_jsonb.
SELECT to_json(found)::text FROM (
SELECT CASE WHEN (s.database = current_database() AND s.plugin = 'pgoutput') IS NOT TRUE
            THEN concat_ws(' ', s.slot_type, 'slot', 'of plugin ' || s.plugin, 'in database ' || s.database)
       END AS other_kind,
       coalesce(s.wal_status = 'lost', false) OR newer.invalidation_reason IS NOT NULL
           OR newer.conflicting IS TRUE AS lost,
       newer.invalidation_reason,
       newer.failover IS TRUE AS failover,
       (SELECT string_agg(name, ', ')
        FROM regexp_split_to_table(lower(current_setting('synchronized_standby_slots', true)), '[\s,"]+') name
        WHERE name <> '' AND newer.failover AND NOT pg_is_in_recovery() AND NOT EXISTS (
            SELECT FROM pg_replication_slots standby
            WHERE standby.slot_name = name AND standby.slot_type = 'physical'
              AND (standby.active OR standby.restart_lsn >= wal.flushed))) AS awaited_standbys,
       s.active_pid,
       s.confirmed_flush_lsn::text AS confirmed,
       greatest(wal.flushed - s.confirmed_flush_lsn, 0)::int8 AS lag_bytes,
       greatest(wal.flushed - s.restart_lsn, 0)::int8 AS retained_bytes,
       CASE WHEN s.safe_wal_size < 0 THEN 0 ELSE s.safe_wal_size END AS safe_bytes
FROM pg_replication_slots s,
     jsonb_to_record(to_jsonb(s)) newer (invalidation_reason text, conflicting bool, failover bool),
     (SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
                  ELSE pg_current_wal_flush_lsn() END) wal (flushed)
WHERE s.slot_name = $1) found
