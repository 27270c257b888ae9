INSERT INTO walstep.objects (kind, identity, name, made_from) VALUES ({kind}, {identity}, {name}, 0)
ON CONFLICT (kind, identity) DO UPDATE SET (made_from, problem) = (0, NULL);
