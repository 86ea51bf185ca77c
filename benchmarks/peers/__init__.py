"""`make bench-peers`: Pullcord, four other frameworks and a bare loop, side by side."""
