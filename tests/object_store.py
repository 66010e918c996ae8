"""A stand-in for gs://. It has whole objects under flat names: no folders, appends or renames."""

import io

import fsspec


class ObjectStore(fsspec.AbstractFileSystem):
    protocol, cachable = ("gs", "gcs"), False

    def __init__(self):
        super().__init__()
        self.objects = {}
        self.after_write = lambda name: None

    def ls(self, path, detail=True, **options):
        path, found = self._strip_protocol(path), {}
        for name, content in self.objects.items():
            if name == path:
                found[name] = {"name": name, "type": "file", "size": len(content)}
            elif name.startswith(f"{path}/") or not path:
                child = "/".join(name.split("/")[: path.count("/") + 1 + bool(path)])
                kind = "file" if child == name else "directory"
                found[child] = {"name": child, "type": kind, "size": len(content)}
        if not found:
            raise FileNotFoundError(path)
        return list(found.values() if detail else found)

    def _open(self, path, mode="rb", **options):
        if mode == "rb":
            self.ls(path)
            return io.BytesIO(self.objects[path])
        assert mode == "wb", "Objects cannot be appended to."
        return _Upload(self, path)

    def rm(self, path, recursive=False, maxdepth=None):
        path = self._strip_protocol(path)
        for name in list(self.objects):
            if name == path or (recursive and name.startswith(f"{path}/")):
                del self.objects[name]

    def mv(self, *paths, **options):
        raise AssertionError("Objects cannot be renamed.")


class _Upload(io.BytesIO):
    def __init__(self, store, name):
        super().__init__()
        self._store, self._name = store, name
        self._is_written = False

    def write(self, content):
        self._is_written = True
        return super().write(content)

    def close(self):
        # As through TensorFlow, a file that is opened but never written to makes no object.
        if self._is_written and not self.closed:
            self._store.objects[self._name] = self.getvalue()
            super().close()
            self._store.after_write(self._name)
