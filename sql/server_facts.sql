SELECT current_setting('server_version_num')::int AS version,
       current_setting('server_encoding') = 'SQL_ASCII' AS sql_ascii,
       pg_is_in_recovery() AS standby
