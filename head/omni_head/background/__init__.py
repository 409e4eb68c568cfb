"""Jobs that go on when their client leaves, and that another head continues when theirs is lost."""
