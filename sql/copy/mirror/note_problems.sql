-- Makes $3 the problems of the objects with the kinds $1 and identities $2, and clears all others.
WITH given (kind, identity, problem) AS (SELECT * FROM unnest($1::text[], $2::text[], $3::text[])),
cleared AS (
    UPDATE walstep.objects SET problem = NULL
    WHERE problem IS NOT NULL AND (kind, identity) NOT IN (SELECT kind, identity FROM given))
INSERT INTO walstep.objects (kind, identity, name, problem)
SELECT DISTINCT ON (kind, identity) kind, identity, '', problem FROM given
ON CONFLICT (kind, identity) DO UPDATE SET problem = excluded.problem
