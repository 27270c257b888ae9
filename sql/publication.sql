SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate AS all_operations,
       pubupdate OR pubdelete AS needs_identity,
       obj_description(oid, 'pg_publication') AS comment
FROM pg_publication
WHERE pubname = $1
