"""The former home of `BindingCache`."""

from spaces.binding.cache import BindingCache as BindingCache
