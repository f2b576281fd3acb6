-- Note when an upload lapses, unless another submitter has already made it a run.
-- KEYS: expiry, the run's meta
-- ARGV: run, the time
if call('EXISTS', KEYS[2]) == 0 then call('ZADD', KEYS[1], ARGV[2], ARGV[1]) end
