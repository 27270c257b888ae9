-- One of the tables $1, or a partition of it, that an enabled subscription writes to.
SELECT srrelid::regclass::text AS table, subname::text AS subscription
FROM pg_subscription_rel JOIN pg_subscription s ON s.oid = srsubid
WHERE subenabled AND EXISTS (
    SELECT FROM unnest($1::text[]) name
    WHERE to_regclass(name) = srrelid OR to_regclass(name) IN (SELECT relid FROM pg_partition_ancestors(srrelid)))
LIMIT 1
