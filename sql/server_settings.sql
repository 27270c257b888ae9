-- What decides whether this server suits logical replication.
SELECT current_setting('wal_level') AS wal_level,
       current_setting('max_slot_wal_keep_size') = '-1' AS unlimited_wal,
       current_setting('synchronous_standby_names') AS synchronous_standbys,
       current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots) AS free_slots,
       current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication) AS free_senders,
       current_user::text AS role,
       -- A provider shows in the role that it gives its customers.
       ARRAY(SELECT rolname::text FROM pg_roles
             WHERE rolname IN ('rds_superuser', 'cloudsqlsuperuser', 'neon_superuser')) AS provider_roles
