-- How this server prints all that the schema walstep_trial holds, or null if it holds only a table.
WITH space AS (SELECT 'walstep_trial'::regnamespace::oid AS oid),
relations AS (SELECT c.* FROM pg_class c JOIN space ON space.oid = c.relnamespace),
definitions (text) AS (
    SELECT concat(relkind, reloptions, pg_get_viewdef(oid)) FROM relations WHERE relkind IN ('v', 'm')
    UNION ALL SELECT pg_get_indexdef(oid) FROM relations WHERE relkind = 'i'
    UNION ALL SELECT pg_get_partkeydef(oid) FROM relations WHERE relkind = 'p'
    UNION ALL SELECT concat(ftserver, ftoptions, ARRAY(
                  SELECT ROW(attname, atttypid, atttypmod, attcollation, attnotnull, attfdwoptions)
                  FROM pg_attribute WHERE attrelid = ftrelid ORDER BY attnum),
                  ARRAY(SELECT inhparent FROM pg_inherits WHERE inhrelid = ftrelid ORDER BY inhseqno))
              FROM pg_foreign_table JOIN relations ON relations.oid = ftrelid
    UNION ALL SELECT concat(attgenerated, atttypid, pg_get_expr(adbin, adrelid))
              FROM pg_attrdef JOIN relations ON relations.oid = adrelid
              JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
    UNION ALL SELECT pg_get_ruledef(r.oid) FROM pg_rewrite r JOIN relations ON relations.oid = ev_class
    UNION ALL SELECT pg_get_triggerdef(t.oid) FROM pg_trigger t JOIN relations ON relations.oid = tgrelid WHERE NOT tgisinternal
    UNION ALL SELECT ROW(polcmd, polpermissive, polroles, pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid))::text
              FROM pg_policy JOIN relations ON relations.oid = polrelid
    UNION ALL SELECT pg_get_constraintdef(c.oid) FROM pg_constraint c JOIN space ON space.oid = connamespace WHERE contype <> 'n'
    UNION ALL SELECT pg_get_expr(typdefaultbin, 0) FROM pg_type JOIN space ON space.oid = typnamespace
    UNION ALL SELECT pg_get_functiondef(p.oid) FROM pg_proc p JOIN space ON space.oid = pronamespace
    UNION ALL SELECT pg_get_statisticsobjdef(s.oid) FROM pg_statistic_ext s JOIN space ON space.oid = stxnamespace)
SELECT string_agg(text, E'\n' ORDER BY text COLLATE "C") FROM definitions
