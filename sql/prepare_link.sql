-- Facts about a replication connection. A SQL_ASCII database may hold bytes that are not UTF-8, and
-- asking it for UTF-8 would stop the stream at the first of them.
SELECT current_setting('server_version_num'),
       pg_backend_pid(),
       (SELECT setting FROM pg_settings WHERE name = 'wal_sender_timeout'),
       pg_is_in_recovery(),
       CASE WHEN current_setting('server_encoding') = 'SQL_ASCII'
            THEN set_config('client_encoding', 'SQL_ASCII', false) END
