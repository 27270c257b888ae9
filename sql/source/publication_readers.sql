-- The slots other than $1 that could be read with publication $2. Each comes with the options of its
-- consumer's command, if one is connected and this role sees all of the command.
SELECT json_build_array(slot, options, other_comments)::text FROM (
SELECT slot_name::text AS slot,
       (SELECT substring(query FROM '^START_REPLICATION .*publication_names(.*)\)\s*;?$')
        FROM pg_stat_activity WHERE pid = active_pid) AS options,
       (SELECT coalesce(string_agg(obj_description(oid, 'pg_publication'), E'\n'), '')
        FROM pg_publication WHERE oid <> $2::oid) AS other_comments
FROM pg_replication_slots
WHERE database = current_database() AND plugin = 'pgoutput' AND NOT temporary AND slot_name <> $1
UNION ALL
-- A standby's slots are not listed here. But while it has any logical slot, its feedback gives its
-- physical slot a catalog_xmin.
SELECT 'of the standby that uses ' || slot_name, NULL, ''
FROM pg_replication_slots
WHERE slot_type = 'physical' AND catalog_xmin IS NOT NULL
ORDER BY 1) readers
