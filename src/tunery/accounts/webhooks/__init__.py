"""The webhooks through which a tenant hears of events, such as a job's end."""
