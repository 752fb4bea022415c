"""Each module measures one subject, in its `run(lab, report)`."""
