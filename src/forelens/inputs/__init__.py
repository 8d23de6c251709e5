"""What the readers of users' questions, traces and corpora share."""
