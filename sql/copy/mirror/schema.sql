-- A mirror's own record, beside the copy's. That these tables exist makes the database a mirror.
CREATE TABLE walstep.objects (
    -- Each object that came from the source, and may therefore be dropped when the source drops it.
    kind text,
    identity text,
    name text NOT NULL,
    made_from bigint,           -- null unless walstep made the object, rather than found it there
    problem text,               -- why it could not be made or dropped
    PRIMARY KEY (kind, identity)
);

CREATE TABLE walstep.mirror (
    stream text PRIMARY KEY,
    -- Of both catalogs, when they were last found to agree.
    fingerprints text NOT NULL
);
