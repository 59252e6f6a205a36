"""What Berth talks about: requests, records, units and states. Imports nothing else of Berth."""
