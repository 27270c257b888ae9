SELECT rolname::text AS name, rolsuper AS is_superuser, pg_has_role(oid, 'MEMBER') AS is_member FROM pg_roles
