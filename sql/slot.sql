-- The slot named $1. `failover` exists from 17 on, hence the detour through to_jsonb.
SELECT coalesce(s.database = current_database() AND s.plugin = 'pgoutput', false) AS ours,
       concat_ws(' ', s.slot_type, 'slot', 'of plugin ' || s.plugin, 'in database ' || s.database) AS description,
       coalesce(s.wal_status = 'lost', false) OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL AS lost,
       coalesce((to_jsonb(s) -> 'failover')::bool, false) AS failover,
       s.active_pid,
       s.confirmed_flush_lsn::text AS confirmed,
       greatest(wal.flushed - s.confirmed_flush_lsn, 0)::int8 AS lag_bytes,
       greatest(wal.flushed - s.restart_lsn, 0)::int8 AS retained_bytes
FROM pg_replication_slots s,
     (SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
                  ELSE pg_current_wal_flush_lsn() END) wal (flushed)
WHERE s.slot_name = $1
