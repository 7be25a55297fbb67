"""The DRA manager: drivers' endpoints, their health reports, and the preparing of claims."""
