-- Forgets the objects with the kinds $1 and identities $2.
DELETE FROM walstep.objects WHERE (kind, identity) IN (SELECT * FROM unnest($1::text[], $2::text[]))
