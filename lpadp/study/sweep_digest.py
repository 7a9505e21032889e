from lpadp.mdp.digest import model_digest as model_digest
