"""A JMAP account's mailboxes (RFC 8620 and 8621): `JMAP_TOKEN=… python jmap.py https://mail.example.com copy.db`.

No description can say this: the API's address is found at run time, and a list of changes holds only ids, whose rows
take a second call. It was checked only against a server of ours that follows the RFCs.
"""

import os
import sys

import gapless

MAIL = "urn:ietf:params:jmap:mail"


def mailboxes(http, state):
    session = http.get("/.well-known/jmap").json()

    def call(method, **arguments):
        calls = [[method, {"accountId": session["primaryAccounts"][MAIL], **arguments}, "0"]]
        body = {"using": ["urn:ietf:params:jmap:core", MAIL], "methodCalls": calls}
        [[name, result, _]] = http.post(session["apiUrl"], json=body).json()["methodResponses"]
        if name == "error" and result["type"] == "cannotCalculateChanges":
            raise gapless.Expired
        if name == "error":
            raise gapless.GaplessError(f"{method} failed with {result['type']}.")
        return result

    if state is None:
        everything = call("Mailbox/get", ids=None)
        yield gapless.Page(everything["list"], checkpoint=everything["state"])
        return
    while True:
        changes = call("Mailbox/changes", sinceState=state, maxChanges=100)
        found = call("Mailbox/get", ids=changes["created"] + changes["updated"])
        state = changes["newState"]
        yield gapless.Page(found["list"], deleted=changes["destroyed"] + found["notFound"], checkpoint=state)
        if not changes["hasMoreChanges"]:
            return


if __name__ == "__main__":
    url, dest = sys.argv[1:]
    result = gapless.mirror(url, dest, feeds={"mailboxes": gapless.Feed(mailboxes)}, api_key=os.environ["JMAP_TOKEN"])
    print(f"{result.added} added, {result.changed} changed, {result.removed} removed")
