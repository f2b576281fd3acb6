-- Say that a run's submitter is still there.
-- KEYS: ties
-- ARGV: run
even_if_full(KEYS[1])
call('ZADD', KEYS[1], string.format('%.3f', now()), ARGV[1])
