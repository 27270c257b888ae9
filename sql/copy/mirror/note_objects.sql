-- Records the objects with the kinds $1, identities $2 and names $3, which walstep made if $4 is 0.
INSERT INTO walstep.objects (kind, identity, name, made_from)
SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::bigint[])
ON CONFLICT (kind, identity) DO UPDATE SET name = excluded.name
