"""Users who work in a real Gitea at random, through its API, and what it shows to each of them."""

from itertools import count

USERS = ("ann", "bob", "cy", "dee")
ORGS = ("acme", "globex")
TABLES = ("repositories", "issues", "pull_requests", "comments", "labels")
_VISIBILITIES = ("public", "limited", "private")


class Forge:
    def __init__(self, gitea, random):
        self._gitea, self._random, self._numbers = gitea, random, count()
        self.ids = {name: self._add_user(name) for name in USERS}
        self._repos, self._teams = [], []
        for org in ORGS:
            self._call("POST", "orgs", {"username": org})
            self._add_label(f"orgs/{org}")
            for _ in range(2):
                self._teams.append((org, self._call("POST", f"orgs/{org}/teams", self._team())["id"]))
        for owner in (*ORGS, ORGS[0], USERS[0]):
            self._add_repo(owner)
        for change in (self._seat, self._grant) * 5:
            change()

    def _call(self, method, path, body=None):
        return self._gitea.call(method, f"/api/v1/{path}", body)

    def _try(self, method, path, body=None):
        """Gitea may refuse a random change, as when an issue is gone, or its repository's issues are turned off."""
        self._gitea.request(method, f"/api/v1/{path}", body)

    def _name(self):
        return f"n{next(self._numbers)}"

    def _either(self):
        return self._random.random() < 0.5

    def _add_user(self, name):
        account = {"username": name, "email": f"{name}@example.com", "must_change_password": False}
        return self._call("POST", "admin/users", account | {"password": "a-throwaway-password"})["id"]

    def _add_repo(self, owner):
        name = self._name()
        self._call("POST", f"admin/users/{owner}/repos", {"name": name, "private": True, "auto_init": True})
        self._repos.append(repo := f"{owner}/{name}")
        self._call("POST", f"repos/{repo}/contents/file", {"content": "eA==", "new_branch": "change"})
        self._call("POST", f"repos/{repo}/pulls", {"title": self._name(), "head": "change", "base": "main"})
        label = self._add_label(f"repos/{repo}")
        self._call("POST", f"repos/{repo}/issues", {"title": self._name(), "labels": [label]})
        for number in (1, 2):
            self._call("POST", f"repos/{repo}/issues/{number}/comments", {"body": self._name()})

    def _add_label(self, holder):
        return self._call("POST", f"{holder}/labels", {"name": self._name(), "color": "#112233"})["id"]

    def _team(self):
        units = {unit: self._random.choice(["none", "read", "write"]) for unit in ("repo.issues", "repo.pulls")}
        permission = self._random.choice(["read", "read", "read", "admin"])
        return {"name": self._name(), "permission": permission, "units_map": {"repo.code": "read", **units}}

    def change(self):
        """Make one change, and say of which kind."""
        kinds = [self._seat, self._grant, self._collaborate, self._publish, self._write] * 2
        (kind := self._random.choice([*kinds, self._edit_team, self._hide_owner, self._switch_unit, self._leave]))()
        return kind.__name__

    def _seat(self):
        _, team = self._random.choice(self._teams)
        self._try(self._random.choice(["PUT", "PUT", "DELETE"]), f"teams/{team}/members/{self._random.choice(USERS)}")

    def _leave(self):
        self._try("DELETE", f"orgs/{self._random.choice(ORGS)}/members/{self._random.choice(USERS)}")

    def _grant(self):
        org, team = self._random.choice(self._teams)
        repo = self._random.choice([repo for repo in self._repos if repo.startswith(f"{org}/")])
        self._try(self._random.choice(["PUT", "PUT", "DELETE"]), f"teams/{team}/repos/{repo}")

    def _edit_team(self):
        self._try("PATCH", f"teams/{self._random.choice(self._teams)[1]}", self._team())

    def _collaborate(self):
        path = f"repos/{self._random.choice(self._repos)}/collaborators/{self._random.choice(USERS)}"
        self._try("PUT" if self._either() else "DELETE", path, {"permission": "read"})

    def _publish(self):
        self._call("PATCH", f"repos/{self._random.choice(self._repos)}", {"private": self._either()})

    def _switch_unit(self):
        unit = self._random.choice(["has_issues", "has_pull_requests"])
        self._call("PATCH", f"repos/{self._random.choice(self._repos)}", {unit: self._either()})

    def _hide_owner(self):
        owner, visibility = self._random.choice([*ORGS, USERS[0]]), self._random.choice(_VISIBILITIES)
        path = f"orgs/{owner}" if owner in ORGS else f"admin/users/{owner}"
        self._call("PATCH", path, {"visibility": visibility, "login_name": owner})

    def _write(self):
        issues, text = f"repos/{self._random.choice(self._repos)}/issues", self._name()
        issue = f"{issues}/{self._random.randint(1, 3)}"
        writes = [
            ("POST", issues, {"title": text}),
            ("PATCH", issue, {"title": text, "state": self._random.choice(["open", "closed"])}),
            ("POST", f"{issue}/comments", {"body": text}),
            ("DELETE", f"{issue}/labels", None),
            ("DELETE", f"{issues}/{self._random.randint(2, 4)}", None),
        ]
        self._try(*self._random.choice(writes))

    def shown_to(self, user):
        """For each table, by id, a few of the fields that Gitea gives this user."""

        def get(path):
            answer = self._gitea.request("GET", f"/api/v1/{path}", headers={"Sudo": user})
            assert answer.status_code in (200, 403, 404), f"{path}: {answer.text}"
            return answer.json() if answer.is_success else []

        shown = {table: {} for table in TABLES}
        for org in ORGS:
            shown["labels"] |= {label["id"]: {"name": label["name"]} for label in get(f"orgs/{org}/labels")}
        for name in self._repos:
            if not (repo := get(f"repos/{name}")):
                continue
            shown["repositories"][repo["id"]] = {"name": repo["name"], "is_private": repo["private"]}
            for issue in get(f"repos/{name}/issues?state=all&limit=50"):
                shown["pull_requests" if issue["pull_request"] else "issues"][issue["id"]] = {
                    "number": issue["number"],
                    "title": issue["title"],
                    "is_closed": issue["state"] == "closed",
                    "label_ids": sorted(label["id"] for label in issue["labels"]),
                }
            comments = get(f"repos/{name}/issues/comments?limit=50")
            shown["comments"] |= {comment["id"]: {"body": comment["body"]} for comment in comments}
            shown["labels"] |= {label["id"]: {"name": label["name"]} for label in get(f"repos/{name}/labels")}
        return shown
