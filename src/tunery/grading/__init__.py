"""What the server does with graders: saving, trying and auditing them, and sending their calls to judges."""
