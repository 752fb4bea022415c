"""Each section is a module that measures one subject, in its `run(lab, report)`."""

USUAL = (
    *("zero", "crowd"),
    *("feed", "mirror", "polls", "load", "owners", "capture", "triggers", "mysql", "no_triggers", "size"),
    *("scale", "members", "rules", "fields", "breadth", "behind", "vendors"),
)
ON_REQUEST = ()  # these run only when they are named, and the manual does not show them
