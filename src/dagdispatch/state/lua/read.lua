-- Answer several reads as of one moment. Unlike MULTI, this works on a full server too.
-- ARGV: groups, each its length followed by the words of one command
-- Returns their replies.
local replies, at = {}, 1
while ARGV[at] do
  local last = at + ARGV[at]
  replies[#replies + 1] = call(unpack(ARGV, at + 1, last))
  at = last + 1
end
return replies
