-- We acknowledge what the copy has committed, so the commit must be durable.
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';

-- Each statement looks up a few keys. Its plan is made once, perhaps while the table is still
-- empty, and must be the one that uses the index.
SET plan_cache_mode = force_generic_plan;
SET enable_seqscan = off;
SET enable_hashjoin = off;
SET enable_mergejoin = off;
