"""Tables in and out: users' columns and chats, sets and splits, named data sets, and outputs that resume."""
