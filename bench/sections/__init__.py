"""Each section is a module that measures one subject, in its `run(lab, report)`."""

SECTIONS = (
    *("zero", "crowd", "feed", "mirror", "polls", "load", "couchdb", "capture", "triggers", "no_triggers", "size"),
    *("owners", "scale", "members", "rules", "fields", "breadth", "behind", "vendors"),
)
