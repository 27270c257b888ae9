-- Every role, as the JSON of a `Role`.
WITH RECURSIVE this AS (SELECT * FROM pg_database WHERE datname = current_database()),
memberships AS (
    -- From 16 on, whoever creates a role becomes a member that may only administer it.
    SELECT roleid, member FROM pg_auth_members m
    WHERE coalesce(to_jsonb(m) -> 'inherit_option' = 'true' OR to_jsonb(m) -> 'set_option' = 'true', true)),
-- The roles that own something in this database or are named by it, and their members.
users (oid) AS (
    SELECT datdba FROM this JOIN pg_roles owner ON owner.oid = datdba WHERE NOT rolsuper
  UNION
    SELECT refobjid FROM pg_shdepend, pg_database d
    WHERE datname = current_database() AND refclassid = 'pg_authid'::regclass
      AND (dbid = d.oid AND classid <> 'pg_publication'::regclass OR (classid, objid, deptype) = (d.tableoid, d.oid, 'a'))
      AND (deptype = 'o' OR refobjid <> (SELECT oid FROM pg_roles WHERE rolname = current_user))
  UNION
    -- pg_shdepend leaves out the first superuser, which may be both our role and the application's.
    SELECT relowner FROM pg_class c
    WHERE relkind IN ('r', 'p') AND c.oid >= 16384 AND pg_get_userbyid(relowner) = current_user
      AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e'))
  UNION
    SELECT member FROM users JOIN memberships ON roleid = users.oid
    WHERE member <> (SELECT oid FROM pg_roles WHERE rolname = current_user))
SELECT jsonb_build_object(
    'name', rolname,
    'uses_database', oid IN (TABLE users) AND rolname !~ '^pg_',
    'owns_database', oid = (SELECT datdba FROM this),
    'has_owners_rights', pg_has_role(oid, (SELECT datdba FROM this), 'USAGE'),
    'inherits', rolinherit,
    'is_walsteps', rolname = current_user,
    'is_superuser', rolsuper,
    'can_log_in', rolcanlogin,
    'bypasses_row_security', rolbypassrls,
    'member_of', ARRAY(SELECT g.rolname FROM memberships JOIN pg_roles g ON g.oid = roleid
                       WHERE member = r.oid AND (g.oid IN (TABLE users) OR g.rolname ~ '^pg_(read|write)_all_data$')),
    'settings', ARRAY(SELECT setting FROM unnest(rolconfig) setting WHERE setting !~ '^default_transaction_read_only=')
)::text
FROM pg_roles r
ORDER BY rolname
