"""The one decision of who may read what: permissions, owners and memberships."""
